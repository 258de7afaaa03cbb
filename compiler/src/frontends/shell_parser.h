// The parser behind shell_syntax.h. Commands are in shell_parser.cc, words in
// shell_parser_words.cc.
#pragma once

#include "frontends/shell_syntax.h"

namespace ppc::importer::shell {

class Parser {
 public:
  Parser(const ShellText& text, const ShellScript& script, int depth = 0);

  Commands ReadAll();
  Word ReadAllAsQuoted();

 private:
  // Counts one level of nesting while it lives.
  class Level {
   public:
    explicit Level(Parser& parser);
    Level(const Level&) = delete;
    ~Level() { --parser_.depth_; }

   private:
    Parser& parser_;
  };

  bool AtEnd() const { return at_ >= text_.size(); }
  char Peek() const { return AtEnd() ? '\0' : plain_[at_]; }
  bool Sees(std::string_view text) const { return plain_.compare(at_, text.size(), text) == 0; }
  bool SeesAny(std::string_view any) const { return any.find(Peek()) != std::string_view::npos; }
  bool SeesKeyword(std::string_view word) const;
  ShellChar Here() const;
  ShellChar Next();
  bool Take(std::string_view text);
  bool TakeKeyword(std::string_view word) { return SeesKeyword(word) && Take(word); }
  std::string TakeName();
  bool TakeContinuation();
  void SkipBlanks();  // and a comment
  void SkipLines();
  void RequireMore(ShellChar start, std::string_view what) const;
  [[noreturn]] void FailUnexpected() const;

  Commands ReadList();
  Commands ReadListUntil(std::string_view keyword, ShellChar start, std::string_view what);
  Command ReadPipeline();
  Command ReadCommand();
  bool ReadCompound(Command& command);
  void ReadIf(Command& command);
  void ReadCase(Command& command);
  void ReadFor(Command& command);
  void ReadCountingFor(Command& command);
  Commands ReadLoopBody(ShellChar start);
  void ReadTest(Command& command);
  void ReadFunction(Command& command, std::string name);
  void ReadSimple(Command& command);
  bool ReadRedirection(Command& command);
  void ReadHereDocuments();

  bool ReadAssignment(Command& command);
  Word ReadIndexBeforeEquals();
  // A layout string is often pasted without its quotes, so there `|` and brackets are plain.
  Word ReadWord(bool is_layout = false);
  Word ReadUntil(std::string_view ends, ShellChar start, std::string_view what);
  Word ReadFormula(std::string_view end, ShellChar start);
  bool SeesFormula() const;
  void ReadPiece(Word& word, bool quoted);
  void ReadEscapedString(Word& word);
  Part ReadExpansion();
  void ReadBraces(Part& part);
  void ReadBackquotes(Part& part);

  const ShellText& text_;
  std::string plain_;  // with a character of no meaning for each of a placeholder
  const ShellScript& script_;
  size_t at_ = 0;
  int depth_;
  std::vector<std::shared_ptr<HereDocument>> pending_;  // They start on the next line.
};

}  // namespace ppc::importer::shell
