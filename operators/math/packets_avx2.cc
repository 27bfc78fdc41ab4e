#define Eigen CleaveEigenAvx2  // NOLINT(readability-identifier-naming)
#include "operators/math/packets.h"

namespace cleave::math {

constinit const Maps kAvx2Maps = make_maps(Functions());

}  // namespace cleave::math
