#define Eigen CleaveEigenBaseline  // NOLINT(readability-identifier-naming)
#include "operators/math/packets.h"

namespace cleave::math {

constinit const Maps kBaselineMaps = make_maps(Functions());

}  // namespace cleave::math
