// Gives each of the job's processes the dry run's variables again, as job scripts overwrite them.
// It edits `environ` itself: bash has a getenv and a setenv of its own, which are not ready yet.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr char kPython[] = "/.ppc/python";

// The entry that starts with `prefix`, or else the null one at the end.
char** Find(const char* prefix) {
  char** entry = environ;
  while (*entry != nullptr && strncmp(*entry, prefix, strlen(prefix)) != 0) ++entry;
  return entry;
}

void Set(const char* prefix, char* assignment) {
  char** const entry = Find(prefix);
  if (*entry != nullptr) {
    *entry = assignment;
    return;
  }
  const size_t count = entry - environ;
  char** const grown = static_cast<char**>(calloc(count + 2, sizeof(char*)));
  if (grown == nullptr) return;
  for (size_t i = 0; i < count; ++i) grown[i] = environ[i];
  grown[count] = assignment;
  environ = grown;
}

bool HasOurPython(const char* folders) {
  for (const char* folder = folders;; ++folder) {
    const size_t length = strcspn(folder, ":");
    if (length == strlen(kPython) && strncmp(folder, kPython, length) == 0) return true;
    folder += length;
    if (*folder == '\0') return false;
  }
}

[[gnu::constructor]] void RestoreVariables() {
  if (environ == nullptr) return;
  static char dry_run[] = "PPC_DRY_RUN=/.ppc";
  Set("PPC_DRY_RUN=", dry_run);

  const char* const entry = *Find("PYTHONPATH=");
  const char* const folders = entry == nullptr ? "" : strchr(entry, '=') + 1;
  if (HasOurPython(folders)) return;
  const size_t size = sizeof "PYTHONPATH=:" + strlen(kPython) + strlen(folders);
  char* const assignment = static_cast<char*>(malloc(size));
  if (assignment == nullptr) return;
  snprintf(assignment, size, "PYTHONPATH=%s%s%s", kPython, *folders == '\0' ? "" : ":", folders);
  Set("PYTHONPATH=", assignment);
}

}  // namespace
