#pragma once

#include <xxhash.h>

// This replaces XXH3's functions by ones that choose the CPU's widest instructions. The results are
// the same.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif
