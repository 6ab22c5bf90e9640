#define PELTON_KERNELS kPortable
#define PELTON_LANES 4
#include "targets/kernels.h"
