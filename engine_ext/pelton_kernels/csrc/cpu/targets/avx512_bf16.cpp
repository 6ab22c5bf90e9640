#if defined(__x86_64__)
#define PELTON_KERNELS kAvx512Bf16
#define PELTON_LANES 16
#define PELTON_TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,avx512bf16"
#define PELTON_BF16
#include "targets/kernels.h"
#endif
