#include "ppc/schemas/file_io.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "base/utf8.h"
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

void AppendUtf8(std::string& text, char32_t point) {
  const int extra = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  constexpr unsigned kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kLeads[extra] | point >> (6 * extra));
  for (int i = extra - 1; i >= 0; --i) text += static_cast<char>(0x80 | (point >> (6 * i) & 0x3F));
}

std::string FromUtf16(std::string_view bytes, bool little_endian) {
  const auto unit = [&](size_t at) -> char32_t {
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return little_endian ? second << 8 | first : first << 8 | second;
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t point = unit(at);
    if (point >> 10 == 0x36 && at + 3 < bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      point = 0x10000 + ((point & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    AppendUtf8(text, point);
  }
  return text;
}

bool HasControlCharacters(std::string_view text) {
  return std::ranges::any_of(text,
                             [](unsigned char c) { return c < '\t' || (c > '\r' && c < ' '); });
}

// Bytes that are not UTF-8 are taken as Latin-1, which is what an old editor wrote.
std::string Tidy(std::string_view text) {
  std::string tidy;
  tidy.reserve(text.size());
  while (!text.empty()) {
    size_t length = Utf8Length(text);
    const std::string_view character = text.substr(0, std::max<size_t>(length, 1));
    if (character == "\r") {
      tidy += '\n';
      length = text.starts_with("\r\n") ? 2 : 1;
    } else if (character == "\xC2\xA0" || character == "\xA0") {
      tidy += ' ';  // a no-break space, from a web page
    } else if (length == 0) {
      AppendUtf8(tidy, static_cast<unsigned char>(text[0]));
    } else if (character != "\xEF\xBB\xBF" && character != "\xE2\x80\x8B") {
      tidy += character;  // anything but a byte-order mark or a zero-width space
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return tidy;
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

bool NormalizeText(std::string& content) {
  std::string_view text = content;
  std::string converted;
  const bool little_endian = text.starts_with("\xFF\xFE");
  if (little_endian || text.starts_with("\xFE\xFF")) {
    text = converted = FromUtf16(text, little_endian);
  }
  if (text.ends_with('\x1A')) text.remove_suffix(1);  // the end-of-file mark of DOS
  if (HasControlCharacters(text)) return false;
  content = Tidy(text);
  return true;
}

}  // namespace ppc
