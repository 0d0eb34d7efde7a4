// The two ablations of AAA-Gaussians that change the kernels.
#pragma once

#include "methods/aaa.h"
#include "methods/mip.h"

namespace aag {

// Blends by the depth of the centres.
struct AaaUnsorted : Aaa {
  static constexpr const char* kName = "aaa_unsorted";
  static constexpr bool kSortsPixels = false;

  AAG_FN static Prepared<AaaUnsorted> prepare(const Shape& s, const View& view) {
    return Aaa::prepare<AaaUnsorted>(s, view);
  }
};

// Evaluates 2D splats, and sorts each pixel by the depth that the affine projection implies.
struct AaaFlat : Mip {
  static constexpr const char* kName = "aaa_flat";
  static constexpr bool kSortsPixels = true;

  AAG_FN static Prepared<AaaFlat> prepare(const Shape& s, const View& view) {
    Prepared<AaaFlat> p = Mip::prepare<AaaFlat>(s, view);
    const Footprint f = footprint_of(s, view);
    const Vec3 normal = f.normal * (1.f / f.determinant);
    p.splat.depth_slope[0] = dot(s.axes.z, cross(f.y, normal));
    p.splat.depth_slope[1] = dot(s.axes.z, cross(normal, f.x));
    return p;
  }

  AAG_FN static Real order(const Splat<float>& s, Pixel p, const Fragment&) {
    return max(s.depth + (p.x - s.x) * s.depth_slope[0] + (p.y - s.y) * s.depth_slope[1], kTiny);
  }
  AAG_FN static Real depth_at(const Splat<float>& s, Real) { return s.depth; }
};

}  // namespace aag
