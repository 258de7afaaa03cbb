#include "ppc/schemas/file_io.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <span>

#include "ppc/schemas/diagnostic.h"
#include "ppc/schemas/text.h"

namespace ppc {
namespace {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_;
};

[[noreturn]] void Fail(const std::filesystem::path& path, std::string_view verb,
                       std::string_view cause, std::string help) {
  Diagnostics diagnostics;
  diagnostics.Error(Code::kBadInput, fmt::format("cannot {} `{}`: {}", verb, path.string(), cause))
      .At({.file = path.string()})
      .Help(std::move(help));
  throw Error(std::move(diagnostics));
}

[[noreturn]] void FailToWrite(const std::filesystem::path& path, int failure) {
  Fail(path, "write", std::strerror(failure),
       "check that its folder exists, is writable and has room");
}

bool WriteAll(int descriptor, std::string_view content) {
  while (!content.empty()) {
    const ssize_t written = write(descriptor, content.data(), content.size());
    if (written < 0 && errno != EINTR) return false;
    content.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

// Returns the errno of the failure, or 0.
int Replace(const std::filesystem::path& target, std::string_view content) {
  static std::atomic<int> counter;
  const std::filesystem::path scratch =
      target.parent_path() / fmt::format(".ppc-{}-{}.tmp", getpid(), counter++);
  const Descriptor file(open(scratch.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.get() < 0) return errno;
  if (struct stat old{}; stat(target.c_str(), &old) == 0) fchmod(file.get(), old.st_mode & 0777);
  if (WriteAll(file.get(), content) && fdatasync(file.get()) == 0 &&
      rename(scratch.c_str(), target.c_str()) == 0) {
    return 0;
  }
  const int failure = errno;
  unlink(scratch.c_str());
  return failure;
}

bool IsControl(unsigned char c) { return c < '\t' || (c > '\r' && c < ' '); }

struct Replacement {
  std::string_view from, to;
};

// A byte-order mark, and the no-break and zero-width spaces that come with text from web pages.
constexpr Replacement kPlainForms[] = {
    {"\r\n", "\n"}, {"\r", "\n"}, {"\uFEFF", ""}, {"\u00A0", " "}, {"\u200B", ""}};
constexpr Replacement kEscapes[] = {
    {"\uFEFF", R"(\ufeff)"}, {"\u00A0", R"(\u00a0)"}, {"\u200B", R"(\u200b)"}};

std::string Replaced(std::string_view content, std::span<const Replacement> replacements) {
  std::string text;
  text.reserve(content.size());
  while (!content.empty()) {
    const auto found = std::ranges::find_if(
        replacements, [&](const Replacement& each) { return content.starts_with(each.from); });
    const bool stays = found == replacements.end();
    text += stays ? content.substr(0, 1) : found->to;
    content.remove_prefix(stays ? 1 : found->from.size());
  }
  return text;
}

}  // namespace

std::string ReadFile(const std::filesystem::path& path, int64_t max_bytes) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat facts{};
  if (file.get() < 0 || fstat(file.get(), &facts) != 0) {
    Fail(path, "read", std::strerror(errno), "check the path and its permissions");
  }
  const auto refuse_size = [&] {
    Fail(path, "read", "it is larger than the limit of " + ByteSize(max_bytes),
         "check that this is the right file");
  };
  if (facts.st_size > max_bytes) refuse_size();
  // A pipe has no size, so the buffer grows until a read returns nothing.
  std::string content(facts.st_size + 1, '\0');
  for (size_t size = 0;;) {
    if (size == content.size()) content.resize(std::min<size_t>(2 * size + 4096, max_bytes + 1));
    const ssize_t got = read(file.get(), content.data() + size, content.size() - size);
    if (got < 0 && errno != EINTR) Fail(path, "read", std::strerror(errno), "give a readable file");
    size += std::max<ssize_t>(got, 0);
    if (static_cast<int64_t>(size) > max_bytes) refuse_size();
    if (got == 0) return content.resize(size), content;
  }
}

void WriteFile(const std::filesystem::path& path, std::string_view content) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  int failure = 0;
  if (exists(status) && !is_regular_file(status)) {
    // A device or a pipe cannot be replaced.
    const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (file.get() < 0 || !WriteAll(file.get(), content)) failure = errno;
  } else {
    // Through a symbolic link, not over it.
    failure = Replace(exists(status) ? std::filesystem::canonical(path, ignored) : path, content);
  }
  if (failure != 0) FailToWrite(path, failure);
}

void RequireWritable(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  if (is_directory(status)) FailToWrite(path, EISDIR);
  const std::filesystem::path target = exists(status) ? canonical(path, ignored) : path;
  const std::filesystem::path changed =
      exists(status) && !is_regular_file(status) ? path : target.parent_path() / ".";
  if (access(changed.c_str(), W_OK) != 0) FailToWrite(path, errno);
}

bool HasControlCharacters(std::string_view content) {
  return std::ranges::any_of(content, IsControl);
}

std::string DecodeText(std::string_view content, const std::string& name) {
  const std::string_view valid = content.substr(0, ValidUtf8Length(content));
  if (const auto end = std::ranges::find_if(valid, IsControl); end != content.end()) {
    Diagnostics diagnostics;
    diagnostics.Error(Code::kBadInput, fmt::format("`{}` is not text in the UTF-8 encoding", name))
        .At({name, 1 + static_cast<int>(std::count(content.begin(), end, '\n')), 1})
        .Help(
            "save it as plain text in UTF-8, and not in UTF-16, Latin-1 or a program's own format");
    throw Error(std::move(diagnostics));
  }
  return Replaced(content, kPlainForms);
}

std::string EscapeInvisible(std::string_view text) { return Replaced(text, kEscapes); }

}  // namespace ppc
