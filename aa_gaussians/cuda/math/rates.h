// The rates, in pixels per unit length, at which the training cameras sample a point.
#pragma once

#include "math/shape.h"

namespace aag {

// A camera sees what projects within this fraction of the image's size beyond its edges.
constexpr float kSeenMargin = 0.15f;

// A camera that sees a point this many times more coarsely than the best one, as from the other end
// of a street, has taught it next to nothing, and does not count for the lowest rate.
constexpr float kWidestRange = 32;

AAG_FN void rates_from(Real least, Vec3 point, const float* cameras, int count, float near,
                       Real& highest, Real& lowest) {
  highest = 0.f, lowest = as_real(Bits(0x7f800000));
  for (const float* c = cameras; c < cameras + count * kCameraFloats; c += kCameraFloats) {
    const auto row = [&](const float* r) AAG_INLINE {
      return r[3] + point.x * r[0] + point.y * r[1] + point.z * r[2];
    };
    const Real z = row(c + 8);
    const Real off_centre = max(abs(row(c) - 0.5f * z), abs(row(c + 4) - 0.5f * z));
    const Mask seen = z > near && off_centre <= z * (0.5f + kSeenMargin);
    const Real rate = c[12] / z;
    highest = select(seen, max(highest, rate), highest);
    lowest = select(seen && rate >= least, min(lowest, rate), lowest);
  }
}

AAG_FN void rate_range(Vec3 point, const float* cameras, int count, float near, Real& highest,
                       Real& lowest) {
  rates_from(0.f, point, cameras, count, near, highest, lowest);
  const Real least = highest * (1 / kWidestRange);
  if (any(lowest < least)) rates_from(least, point, cameras, count, near, highest, lowest);
}

}  // namespace aag
