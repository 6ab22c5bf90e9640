// Compiles every kernel for one instruction set. The file that includes this defines:
//   PELTON_KERNELS  the name of the table to fill
//   PELTON_LANES    floats in a vector
//   PELTON_TARGET   the compiler's names for the instructions, unless they are the baseline
//   PELTON_BF16     if those include the bf16 dot product

// Whatever other files share comes first, so that it is compiled for the baseline.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/arguments.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PELTON_QUOTE(text) _Pragma(#text)
#define PELTON_PRAGMA(text) PELTON_QUOTE(text)
#if defined(PELTON_TARGET) && defined(__clang__)
PELTON_PRAGMA(clang attribute push(__attribute__((target(PELTON_TARGET))), apply_to = function))
#elif defined(PELTON_TARGET)
PELTON_PRAGMA(GCC target(PELTON_TARGET))
#endif

#include "attention/attention.h"
#include "attention/encoder_attention.h"
#include "elementwise/encoder.h"
#include "elementwise/gates.h"
#include "elementwise/norm_rope.h"
#include "gemm/linear.h"
#include "gemm/lora.h"
#include "moe/moe.h"
#include "sampling/sampling.h"
#include "ssm/deltanet.h"
#include "ssm/mamba.h"

namespace pelton {
const Kernels PELTON_KERNELS = {begin_step,
                                linear,
                                add_lora,
                                activate_pairs,
                                moe,
                                add_rms_norm,
                                gate_ple,
                                cap_logits,
                                rope_and_cache,
                                attention,
                                sample,
                                log_probabilities,
                                gated_delta_rule,
                                mamba2,
                                sigmoid_gate,
                                copy_rows,
                                add_layer_norm,
                                rotate_heads,
                                encoder_attention,
                                apply_pointwise,
                                mean_rows};
}

#if defined(PELTON_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
