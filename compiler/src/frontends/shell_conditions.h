// Decides the tests of a script, where their operands are known.
#pragma once

#include "frontends/shell_variables.h"

namespace ppc::importer::shell {

// The operands of `test` or `[`; or of `[[`, if `extended`.
Truth Test(const ShellWords& words, bool extended, Variables& variables, ShellDoubts& doubts);
// As in `case`. The pattern's quoted characters are plain.
Truth Matches(const ShellText& text, const ShellText& pattern, ShellDoubts& doubts);
Truth IsEmpty(const ShellText& text, ShellDoubts& doubts);

}  // namespace ppc::importer::shell
