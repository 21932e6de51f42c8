// What Debian's compiler, libstdc++ and LLVM expect of glibc, and version 2.28 lacks. The portable
// wheel links this into each binary, unexported. See cmake/sysroot.cmake.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// Zero is always safe: reference counts are then atomic.
char __libc_single_threaded = 0;

// On x86-64 and AArch64, the kernel's `struct stat` is glibc's, with or without the 64.
int stat(const char* path, struct stat* result) {
  return (int)syscall(SYS_newfstatat, AT_FDCWD, path, result, 0);
}

int lstat(const char* path, struct stat* result) {
  return (int)syscall(SYS_newfstatat, AT_FDCWD, path, result, AT_SYMLINK_NOFOLLOW);
}

int fstat(int file, struct stat* result) { return (int)syscall(SYS_fstat, file, result); }

int fstat64(int file, struct stat64* result) { return (int)syscall(SYS_fstat, file, result); }

uint32_t arc4random(void) {
  uint32_t value = 0;
  while (getrandom(&value, sizeof value, 0) != (ssize_t)sizeof value) {
    if (errno != EINTR) abort();  // as glibc's does: the caller cannot be told
  }
  return value;
}

// Only LLVM's timers ask, for a column that Ferrule never prints.
struct mallinfo2 mallinfo2(void) { return (struct mallinfo2){0}; }

struct Search {
  uintptr_t address;
  struct dl_find_object* result;
};

static int describe_if_it_holds(struct dl_phdr_info* object, size_t size, void* data) {
  (void)size;
  const struct Search* search = data;
  struct dl_find_object found = {0};
  for (int i = 0; i < object->dlpi_phnum; ++i) {
    const ElfW(Phdr)* segment = &object->dlpi_phdr[i];
    const uintptr_t start = object->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_GNU_EH_FRAME) found.dlfo_eh_frame = (void*)start;
    if (segment->p_type == PT_LOAD && search->address - start < segment->p_memsz) {
      found.dlfo_map_start = (void*)start;
      found.dlfo_map_end = (void*)(start + segment->p_memsz);
    }
  }
  if (!found.dlfo_map_end) return 0;
  *search->result = found;
  return 1;
}

// The unwinder finds the frame tables of an address with this, and reads only `dlfo_eh_frame`.
int _dl_find_object(void* address, struct dl_find_object* result) {
  struct Search search = {(uintptr_t)address, result};
  return dl_iterate_phdr(describe_if_it_holds, &search) ? 0 : -1;
}
