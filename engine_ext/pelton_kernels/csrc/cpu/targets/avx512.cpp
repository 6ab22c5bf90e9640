#if defined(__x86_64__)
#define PELTON_KERNELS kAvx512
#define PELTON_LANES 16
#define PELTON_TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma"
#include "targets/kernels.h"
#endif
