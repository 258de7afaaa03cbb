// The working folder, the files that a script writes, and where those that it reads are found.
#include <fmt/format.h>

#include <filesystem>

#include "frontends/shell_reader.h"
#include "ppc/schemas/text.h"

namespace ppc::importer::shell {
namespace {

namespace fs = std::filesystem;

// Two paths may lead to one file, so a file is noted by its name alone.
std::string NoteOf(const ShellText& path) { return fmt::format(">{}", BaseName(Spell(path))); }

bool IsCodeOrConfig(const std::string& path) {
  return IsScript(path) ||
         IsAmong(fs::path(path).extension().string(), {".json", ".env", ".conf", ".cfg"}) ||
         BaseName(path) == ".env";
}

// Unknown text at the start of a line may be any command, and a branch may leave out any text.
bool IsKnownCode(const ShellText& text, const ShellDoubts& doubts) {
  for (bool starts_line = true; const ShellChar& each : text) {
    if (starts_line && doubts.KindOf(each.doubt) == Doubt::Kind::kAnything) return false;
    if (each.doubt != 0 && !each.opaque && each.c == '\n') return false;
    starts_line = each.c == '\n' || (starts_line && IsSpace(each));
  }
  return true;
}

}  // namespace

bool IsScript(const std::string& path) {
  return IsAmong(fs::path(path).extension().string(), {".sh", ".bash", ".slurm", ".sbatch"});
}

ShellText Reader::FromFolder(const ShellText& path) const {
  const Variable* folder = variables_.Find(kFolder);
  if (path.empty() || path[0].opaque || path[0].c == '/' || path[0].c == '~') return path;
  ShellText whole = folder == nullptr ? ShellText() : folder->items[0];
  if (!whole.empty()) whole.push_back({.c = '/'});
  whole.insert(whole.end(), path.begin() + (Spell(path).starts_with("./") ? 2 : 0), path.end());
  return whole;
}

void Reader::ChangeFolder(std::span<const ShellText> operands) {
  const bool is_named = operands.size() == 1 && Spell(operands[0]) != "-";
  ShellText folder = is_named ? FromFolder(operands[0]) : variables_.Value("PWD");
  variables_.Spend(folder.size());
  variables_.Put(kFolder, {{std::move(folder)}});
}

void Reader::Write(const ShellText& path, ShellText text, bool appends) {
  if (Spell(path).starts_with("/dev/")) return;
  if (appends) {
    const ShellText before = WrittenTo(path).value_or(UnknownText(path));
    text.insert(text.begin(), before.begin(), before.end());
  }
  variables_.Spend(text.size());
  variables_.Put(NoteOf(path), {{FromFolder(path), std::move(text)}});
}

ShellText Reader::UnknownText(const ShellText& path) {
  return variables_.Placeholder("$(...)",
                                {.kind = Doubt::Kind::kAnything,
                                 .reason = fmt::format("ppc cannot tell what {} holds by line {}",
                                                       Quoted(Spell(path)), variables_.at.line)});
}

std::optional<ShellText> Reader::WrittenTo(const ShellText& path) {
  const Variable* file = variables_.Find(NoteOf(path));
  if (file == nullptr) return std::nullopt;
  if (file->items.size() == 1) return file->items[0];  // The branches differ.
  return Same(file->items[0], FromFolder(path)) ? file->items[1] : UnknownText(path);
}

// A program that is given a script or a config may rewrite it, unless it is known to only read.
void Reader::NoteChangedFiles(const ShellWords& words, const std::optional<ShellText>& input) {
  const std::string program(BaseName(Spell(words[0])));
  const auto has = [&](std::string_view option) {
    return std::ranges::any_of(
        words, [&](const ShellText& word) { return Spell(word).starts_with(option); });
  };
  if (IsAmong(program, {"awk", "basename", "cat", "chmod", "diff", "dirname", "envsubst", "grep",
                        "head", "jq", "ls", "md5sum", "readlink", "realpath", "tail", "wc"}) ||
      (program == "sed" && !has("-i") && !has("--in-place")))
    return;
  std::span<const ShellText> operands = std::span(words).subspan(1);
  const bool copies = IsAmong(program, {"cp", "ln", "mv", "rsync", "scp"});
  if (copies && !operands.empty() && !IsAmong(Spell(operands.back()), {".", "./"}))
    operands = operands.last(1);
  for (const ShellText& operand : operands) {
    const auto equals = std::ranges::find(operand, '=', &ShellChar::c);
    const ShellText path(equals == operand.end() ? operand.begin() : equals + 1, operand.end());
    if (program == "tee" && input) {
      Write(path, *input, has("-a") || has("--append"));
    } else if (copies || program == "sed" || IsCodeOrConfig(Spell(path)) ||
               variables_.Find(NoteOf(path)) != nullptr) {
      Write(path, UnknownText(path), false);
    }
  }
}

void Reader::NoteDeepSpeedConfig(const ShellWords& words) {
  ShellWords loose = SplitAtSpaces(JoinWithSpaces(words));
  std::optional<ShellText> path;
  for (size_t i = 0; i < loose.size(); ++i) {
    const auto equals = std::ranges::find(loose[i], '=', &ShellChar::c);
    if (!IsAmong(Spell({loose[i].begin(), equals}), {"--deepspeed_config", "--deepspeed-config"}))
      continue;
    if (equals != loose[i].end()) {
      path.emplace(equals + 1, loose[i].end());
    } else if (i + 1 < loose.size()) {
      path = loose[i + 1];
    }
  }
  if (!path) return;
  std::optional<ShellText> text = WrittenTo(*path);
  std::optional<ShellText>& config = script_.deepspeed_config;
  const bool differs = text && config ? !Same(*text, *config) : text || config;
  config = std::exchange(names_config_, true) && differs ? UnknownText(*path) : std::move(text);
}

// The first working folder is not known, and often neither is the start of the path. So the file is
// looked for from the folder of the script: by all that is known of its path, and then by its name.
std::optional<std::string> Reader::FindFile(const ShellText& written) {
  const ShellText path = FromFolder(written);
  const auto known = std::ranges::find_if(path.rbegin(), path.rend(), &ShellChar::doubt).base();
  std::string rest = Spell({known, path.end()});
  if (known != path.begin() && !rest.starts_with('/')) return std::nullopt;
  // As in conf/$SIZE/model.sh, where the variable chooses among files of one name.
  for (bool is_inside = false; const ShellChar& each : written) {
    const Doubt::Kind kind = doubts_.KindOf(each.doubt);
    if (each.doubt != 0 &&
        (kind == Doubt::Kind::kBranch || (is_inside && kind == Doubt::Kind::kUnset)))
      return std::nullopt;
    is_inside |= each.doubt == 0;
  }
  if (known != path.begin()) rest.erase(0, rest.find_first_not_of('/'));
  // A plain path starts at the working folder, and not at the file that has it.
  std::array scripts = {open_files_.back(), open_files_.front()};
  if (DoubtOf(written) == 0) std::swap(scripts[0], scripts[1]);
  for (const std::string& relative : {rest, std::string(BaseName(rest))}) {
    for (const std::string& script : scripts) {
      std::string file = (fs::path(script).parent_path() / relative).lexically_normal();
      std::error_code absent;
      if (!fs::is_regular_file(file, absent) ||
          std::ranges::any_of(open_files_, [&](const std::string& open) {
            return fs::equivalent(file, open, absent);
          }))
        continue;
      if (fs::path(Spell(path)).lexically_normal() != file)
        script_.assumed.insert(fmt::format("{} is the file `{}`", Quoted(Spell(written)), file));
      return file;
    }
  }
  return std::nullopt;
}

// A file of the same name on the disk may be left from another run, so what the script writes wins.
std::optional<Reader::Code> Reader::FindCode(const ShellText& path) {
  if (std::optional<ShellText> text = WrittenTo(path)) {
    if (!IsKnownCode(*text, doubts_)) return std::nullopt;
    for (ShellChar& each : *text) each.quoted = false;
    return Code{std::move(*text), open_files_.back()};
  }
  const std::optional<std::string> file = FindFile(path);
  if (!file) return std::nullopt;
  return Code{TextOf(ReadText(*file), *file), *file};
}

std::string Reader::HowToSupply(const ShellText& path) {
  const std::string name = Quoted(BaseName(Spell(path)));
  return WrittenTo(path)
             ? fmt::format(
                   "remove the command that changes {}, and put its result beside the script", name)
             : fmt::format("put {} beside the script", name);
}

}  // namespace ppc::importer::shell
