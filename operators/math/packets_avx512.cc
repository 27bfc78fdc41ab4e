#define Eigen CleaveEigenAvx512  // NOLINT(readability-identifier-naming)
#include "operators/math/packets.h"

namespace cleave::math {

constinit const Maps kAvx512Maps = make_maps(Functions());

}  // namespace cleave::math
