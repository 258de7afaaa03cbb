// What the parts of the sandbox share: checked system calls, and small files.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace ppc::tools {

class OwnedDescriptor {
 public:
  explicit OwnedDescriptor(int number) : number_(number) {}
  ~OwnedDescriptor() {
    if (number_ >= 0) close(number_);
  }
  OwnedDescriptor(const OwnedDescriptor&) = delete;
  OwnedDescriptor& operator=(const OwnedDescriptor&) = delete;

  int number() const { return number_; }

 private:
  int number_;
};

// Throws a std::system_error with errno, unless the call `worked`. `step` reads after "cannot".
void RequireStep(bool worked, std::string_view step);

// A path that leads to an open file.
std::string PathOf(int descriptor);
// Whether `path` is `folder`, or lies beneath it. It compares names alone.
bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder);

// Empty if the file cannot be read.
std::string TextOf(const std::filesystem::path& file);
// With one system call, as the kernel's own files need.
void WriteText(const std::filesystem::path& file, std::string_view text);

// The flags of the mount at `path` which a user namespace may not change.
unsigned long LockedFlags(const std::filesystem::path& path);
// Takes away the right to write from the mount at `point`, and adds `flags`.
void MakeReadOnly(const std::filesystem::path& point, unsigned long flags);
// Returns false if nothing was mounted, and throws if the mount stays writable.
bool BindReadOnly(const std::filesystem::path& source, const std::filesystem::path& target,
                  unsigned long flags);

}  // namespace ppc::tools
