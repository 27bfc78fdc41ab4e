#pragma once

// Marks maths that kernels on the CPU and on a GPU share.
#ifdef __CUDACC__
#define CLEAVE_HOST_DEVICE __host__ __device__
#else
#define CLEAVE_HOST_DEVICE
#endif
