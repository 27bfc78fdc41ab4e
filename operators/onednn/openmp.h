#pragma once

// OpenMP's own, which oneDNN obeys. Clang's tools cannot read GCC's <omp.h>.
extern "C" {
int omp_get_max_threads();
void omp_set_num_threads(int threads);
}
