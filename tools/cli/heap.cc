#include "cli/heap.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

namespace ppc::tools {

// All of it is advice, so a call that fails changes only the speed.
void PrepareHeap() {
  constexpr int kMebibyte = 1 << 20;
  constexpr int kRoom = 128 * kMebibyte;
  // Each pass then reuses the memory of the one before.
  mallopt(M_MMAP_THRESHOLD, 32 * kMebibyte);
  mallopt(M_TRIM_THRESHOLD, 2 * kRoom);
  // The heap grows once, by address space alone, and that part gets huge pages.
  mallopt(M_TOP_PAD, kRoom);
  void* const volatile block = std::malloc(kMebibyte);
  char* const end = static_cast<char*>(sbrk(0));
  madvise(end - reinterpret_cast<uintptr_t>(end) % getpagesize() - kRoom, kRoom, MADV_HUGEPAGE);
  std::free(block);
  mallopt(M_TOP_PAD, kMebibyte);
}

}  // namespace ppc::tools
