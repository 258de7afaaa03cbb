// Reads one word of a script, with its quotes, variables, defaults and arithmetic.
#pragma once

#include "frontends/shell_cursor.h"
#include "frontends/shell_variables.h"

namespace ppc::importer {

class ShellWords {
 public:
  ShellWords(ShellCursor& cursor, ShellVariables& variables, ShellScript& script)
      : cursor_(cursor), variables_(variables), script_(script) {}

  // A layout string is often pasted without its quotes, so there `|` and brackets are plain.
  ShellText ReadWord(bool is_layout);

 private:
  void ReadPiece(ShellText& text, bool quoted);
  ShellText ReadExpansion();
  ShellText ReadPlainVariable();
  ShellText ReadCommandOutput(char open, char close);
  ShellText ReadBraces();
  ShellText ReadArithmetic();

  ShellCursor& cursor_;
  ShellVariables& variables_;
  ShellScript& script_;
  int depth_ = 0;
};

}  // namespace ppc::importer
