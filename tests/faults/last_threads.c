// Preloaded, this prints the names of the threads that are left after all other exit handlers.
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

static void list(int status, void* unused) {
  glob_t threads;
  glob("/proc/self/task/*/comm", 0, NULL, &threads);
  for (size_t i = 0; i < threads.gl_pathc; ++i) {
    char name[32];
    FILE* file = fopen(threads.gl_pathv[i], "r");
    if (file != NULL && fgets(name, sizeof name, file) != NULL) fputs(name, stdout);
  }
}

__attribute__((constructor)) static void first(void) { on_exit(list, NULL); }
