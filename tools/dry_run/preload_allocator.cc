// Takes the place of PyTorch's CPU allocator in the job's processes. A large block is address space
// alone until it is written, so a process can hold far more than the machine has, and still fork.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#if defined(__x86_64__) && defined(__GLIBC__)
// A job may bring a C library that is older than the one that ppc was built with.
asm(".symver dlopen, dlopen@GLIBC_2.2.5\n.symver dlsym, dlsym@GLIBC_2.2.5");
#endif

namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSmallestLarge = size_t{64} << 10;
// The arena is given out in chunks. Each holds blocks of one order, that is of 2^order bytes, or is
// a part of a single larger block.
constexpr size_t kChunk = size_t{1} << 30;
constexpr int kArenaOrder = 46;
constexpr size_t kLargestArena = size_t{1} << kArenaOrder;

struct Blocks {
  char* unused;  // the rest of the newest chunk
  char* unused_end;
  void** freed;  // Kept apart, as a link inside a block would cost it a page.
  size_t freed_count;
  size_t freed_room;
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
char* arena;
size_t arena_size;
size_t arena_used;
uint8_t chunk_orders[kLargestArena / kChunk];
Blocks blocks_by_order[kArenaOrder + 1];
size_t allocations;

void Lock() { pthread_mutex_lock(&mutex); }
void Unlock() { pthread_mutex_unlock(&mutex); }

[[gnu::constructor]] void GuardForks() { pthread_atfork(Lock, Unlock, Unlock); }

// The kernel counts a MAP_NORESERVE mapping against nothing, at a fork either.
void ReserveArena() {
  for (size_t size = kLargestArena; size >= kChunk; size /= 2) {
    void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) continue;
    madvise(start, size, MADV_NOHUGEPAGE);
    madvise(start, size, MADV_DONTDUMP);
    arena = static_cast<char*>(start);
    __atomic_store_n(&arena_size, size, __ATOMIC_RELEASE);
    return;
  }
}

void* Take(int order) {
  if (arena == nullptr) ReserveArena();
  Blocks& blocks = blocks_by_order[order];
  if (blocks.freed_count > 0) return blocks.freed[--blocks.freed_count];
  const size_t size = size_t{1} << order;
  if (blocks.unused == blocks.unused_end) {
    const size_t span = size > kChunk ? size : kChunk;
    if (span > arena_size - arena_used) return nullptr;
    chunk_orders[arena_used / kChunk] = order;
    blocks.unused = arena + arena_used;
    blocks.unused_end = blocks.unused + span;
    arena_used += span;
  }
  blocks.unused += size;
  return blocks.unused - size;
}

void PutBack(void* block, Blocks& blocks) {
  if (blocks.freed_count == blocks.freed_room) {
    const size_t room = 2 * blocks.freed_room + 64;
    void* const grown = realloc(static_cast<void*>(blocks.freed), room * sizeof(void*));
    if (grown == nullptr) return;  // Only address space is lost.
    blocks.freed = static_cast<void**>(grown);
    blocks.freed_room = room;
  }
  blocks.freed[blocks.freed_count++] = block;
}

// Throws std::bad_alloc through PyTorch's own C++ library, so that Python shows the line.
[[noreturn]] void Refuse(size_t size) {
  fprintf(stderr, "ppc: this process has no room for a tensor of %zu bytes\n", size);
  if (void* const library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD)) {
    if (void* const raise = dlsym(library, "_ZSt17__throw_bad_allocv"))
      reinterpret_cast<void (*)()>(raise)();
  }
  abort();
}

}  // namespace

namespace c10 {

void* alloc_cpu(size_t size) {
  if (size == 0) return nullptr;
  void* block = nullptr;
  if (size < kSmallestLarge) {
    if (posix_memalign(&block, kAlignment, size) != 0) Refuse(size);
    return block;
  }
  if (size > kLargestArena) Refuse(size);
  Lock();
  block = Take(64 - __builtin_clzll(size - 1));
  Unlock();
  if (block == nullptr) Refuse(size);
  __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED);
  return block;
}

void free_cpu(void* block) {
  const size_t size = __atomic_load_n(&arena_size, __ATOMIC_ACQUIRE);
  const size_t offset =
      size == 0 ? 0 : reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(arena);
  if (offset >= size) return free(block);
  const int order = chunk_orders[offset / kChunk];
  madvise(block, size_t{1} << order, MADV_DONTNEED);
  Lock();
  PutBack(block, blocks_by_order[order]);
  Unlock();
}

}  // namespace c10

// How many large blocks were given out. Python reads it to see that this allocator is in effect.
extern "C" size_t ppc_hollow_allocations() {
  return __atomic_load_n(&allocations, __ATOMIC_RELAXED);
}
