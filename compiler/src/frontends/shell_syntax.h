// A shell script as a tree.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "frontends/shell_script.h"

namespace ppc::importer::shell {

struct Command;
struct Part;
using Commands = std::vector<Command>;
using Word = std::vector<Part>;

struct Part {
  enum class Kind : uint8_t { kText, kVariable, kArithmetic, kOutput };

  Kind kind = Kind::kText;
  bool quoted = false;
  ShellChar at;
  ShellText text;
  // ${<prefix><name>[<index>]<operation><operand>/<second>}
  char prefix = 0;
  std::string name;
  Word index;
  std::string operation;
  Word operand;  // also the formula of $((...))
  std::optional<Word> second;
  Commands commands;  // of $(...)
};

struct Assignment {
  struct Element {
    Word index;
    Word value;
  };

  std::string name;
  bool appends = false;
  bool is_array = false;
  std::vector<Element> elements;  // one, unless it is an array
};

// A branch of `if` or `case`, or a loop's body.
struct Clause {
  Commands test;  // none for `else`
  std::vector<Word> patterns;
  Commands body;
  std::string end;  // in a `case`: ";;", ";&" or ";;&"
};

struct HereDocument {
  std::string end;
  bool expands = true;
  bool drops_tabs = false;
  ShellText text;
};

struct Command {
  enum class Kind : uint8_t {
    kSimple,       // assignments, words
    kDeclaration,  // likewise, of `export`, `local` and so on
    kTest,         // the words of [[ ]]
    kArithmetic,   // the one word of (( ))
    kIf,           // clauses
    kCase,         // one word, clauses
    kWhile,        // one clause
    kFor,          // name, words, body
    kGroup,        // body
    kSubshell,     // body
    kPipeline,     // body
    kFunction,     // name, body
  };
  enum class Link : uint8_t { kNone, kAnd, kOr };

  Kind kind = Kind::kSimple;
  Link link = Link::kNone;  // to the command before
  bool negated = false;
  bool redirected = false;  // Its output goes elsewhere: to `file`, if that is named.
  bool appends = false;
  Word file;
  ShellChar at;
  std::string name;
  std::vector<Assignment> assignments;
  std::vector<Word> words;
  std::vector<Clause> clauses;
  Commands body;
  Commands step;  // of `for ((...))`, which is a kWhile
  std::shared_ptr<HereDocument> input;
  Word input_line;  // after <<<
};

// These throw ppc::Error. Of `script` they need only the names of its files.
Commands Parse(const ShellText& text, const ShellScript& script);
Word ParseHereDocument(const ShellText& text, const ShellScript& script);

// The word's text, if nothing in it is quoted or expanded; else "".
std::string PlainText(const Word& word);

}  // namespace ppc::importer::shell
