// Preloaded into a pserver, it watches the calls that change files under $FAULTY_FOLDER. Once the
// file $FAULTY_ORDER says "kill N", "full N" or "slow N", the Nth such call from then on kills the
// process, reports a full disk or takes 4 s, and the order is replaced by the name of that call.
// With $FAULTY_MEMINFO, the process reads that file in place of /proc/meminfo.
// With $FAULTY_ROOM, no file can be allocated beyond so many bytes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool fails(const char* call, const char* path) {
  const char* folder = getenv("FAULTY_FOLDER");
  if (folder == NULL || strncmp(path, folder, strlen(folder)) != 0) return false;
  FILE* order = fopen(getenv("FAULTY_ORDER"), "r");
  if (order == NULL) return false;
  char fault[8];
  int count = 0;
  const bool pending = fscanf(order, "%7s %d", fault, &count) == 2;
  fclose(order);
  // Counting starts at a write, since the calls before depend on which pserver makes the folder.
  static bool counting = false;
  counting = pending && (counting || strcmp(call, "write") == 0);
  if (!counting) return false;

  order = fopen(getenv("FAULTY_ORDER"), "w");
  count > 1 ? fprintf(order, "%s %d", fault, count - 1) : fprintf(order, "%s %s", call, path);
  fclose(order);
  if (count > 1) return false;
  counting = false;
  if (strcmp(fault, "kill") == 0) raise(SIGKILL);
  if (strcmp(fault, "slow") == 0) sleep(4);
  errno = ENOSPC;
  return strcmp(fault, "full") == 0;
}

static bool fails_on(const char* call, int descriptor) {
  char link[64];
  char path[PATH_MAX] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && fails(call, path);
}

#define REAL(call) ((__typeof__(&call))dlsym(RTLD_NEXT, #call))

int mkdir(const char* path, mode_t mode) {
  return fails("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t size, off_t offset) {
  return fails_on("write", descriptor) ? -1 : REAL(pwrite)(descriptor, bytes, size, offset);
}

int fsync(int descriptor) { return fails_on("sync", descriptor) ? -1 : REAL(fsync)(descriptor); }

int close(int descriptor) {
  const bool failed = (fcntl(descriptor, F_GETFL) & O_WRONLY) != 0 && fails_on("close", descriptor);
  const int result = REAL(close)(descriptor);
  if (failed) errno = ENOSPC;
  return failed ? -1 : result;
}

int rename(const char* from, const char* to) {
  return fails("rename", to) ? -1 : REAL(rename)(from, to);
}

int remove(const char* path) { return fails("remove", path) ? -1 : REAL(remove)(path); }

int posix_fallocate(int descriptor, off_t offset, off_t size) {
  const char* room = getenv("FAULTY_ROOM");
  if (room != NULL && offset + size > atoll(room)) return ENOSPC;
  return REAL(posix_fallocate)(descriptor, offset, size);
}

FILE* fopen64(const char* path, const char* mode) {
  const char* other = strcmp(path, "/proc/meminfo") == 0 ? getenv("FAULTY_MEMINFO") : NULL;
  return REAL(fopen64)(other != NULL ? other : path, mode);
}
