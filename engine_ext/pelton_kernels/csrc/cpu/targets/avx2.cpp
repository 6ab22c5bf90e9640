#if defined(__x86_64__)
#define PELTON_KERNELS kAvx2
#define PELTON_LANES 8
#define PELTON_TARGET "avx2,fma,f16c"
#include "targets/kernels.h"
#endif
