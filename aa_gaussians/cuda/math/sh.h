// View-dependent colour from real spherical harmonics, in the 3DGS basis.
#pragma once

#include "math/linear.h"

namespace aag {

constexpr int kMaxShFloats = 48;

// Calls visit(the number of floats in a Gaussian's SH, as a Constant).
template <class Visit>
AAG_FN void with_sh_width(int sh_count, Visit visit) {
  if (sh_count == 1) visit(Constant<3>());
  else if (sh_count == 4) visit(Constant<12>());
  else if (sh_count == 9) visit(Constant<27>());
  else visit(Constant<48>());
}

// Calls term(index, basis function, its gradient) for the first `count` functions.
template <class Term>
AAG_FN void for_each_harmonic(int count, Vec3 direction, Term term) {
  const Real x = direction.x, y = direction.y, z = direction.z, xx = x * x, yy = y * y, zz = z * z;
  const auto emit = [&](int k, float c, Real value, Real dx, Real dy, Real dz)
                        AAG_INLINE { term(k, value * c, Vec3{dx, dy, dz} * Real(c)); };
  emit(0, 0.28209479f, 1.f, 0.f, 0.f, 0.f);
  if (count < 4) return;
  emit(1, -0.48860251f, y, 0.f, 1.f, 0.f);
  emit(2, 0.48860251f, z, 0.f, 0.f, 1.f);
  emit(3, -0.48860251f, x, 1.f, 0.f, 0.f);
  if (count < 9) return;
  emit(4, 1.09254843f, x * y, y, x, 0.f);
  emit(5, -1.09254843f, y * z, 0.f, z, y);
  emit(6, 0.31539157f, 2.f * zz - xx - yy, -2.f * x, -2.f * y, 4.f * z);
  emit(7, -1.09254843f, x * z, z, 0.f, x);
  emit(8, 0.54627422f, xx - yy, 2.f * x, -2.f * y, 0.f);
  if (count < 16) return;
  const Real ring = 4.f * zz - xx - yy;
  emit(9, -0.59004359f, y * (3.f * xx - yy), 6.f * x * y, 3.f * (xx - yy), 0.f);
  emit(10, 2.89061144f, x * y * z, y * z, x * z, x * y);
  emit(11, -0.45704580f, y * ring, -2.f * x * y, ring - 2.f * yy, 8.f * y * z);
  emit(12, 0.37317633f, z * (2.f * zz - 3.f * (xx + yy)), -6.f * x * z, -6.f * y * z,
       6.f * zz - 3.f * (xx + yy));
  emit(13, -0.45704580f, x * ring, ring - 2.f * xx, -2.f * x * y, 8.f * x * z);
  emit(14, 1.44530572f, z * (xx - yy), 2.f * x * z, -2.f * y * z, xx - yy);
  emit(15, -0.59004359f, x * (xx - 3.f * yy), 3.f * (xx - yy), -6.f * x * y, 0.f);
}

// The colour before its clamp at zero. sh is [count, 3].
AAG_FN Vec3 sh_colour(const Real* sh, int count, Vec3 direction) {
  Vec3 colour = all3(0.5f);
  for_each_harmonic(count, direction, [&](int k, Real basis, Vec3) AAG_INLINE {
    colour = colour + Vec3{sh[3 * k], sh[3 * k + 1], sh[3 * k + 2]} * basis;
  });
  return colour;
}

// Replaces the coefficients by their gradients, and returns the direction's.
AAG_FN Vec3 sh_backward(Real* sh, int count, Vec3 direction, Vec3 d_clamped) {
  const Vec3 colour = sh_colour(sh, count, direction);
  const Vec3 d = {select(colour.x >= 0.f, d_clamped.x, 0.f),
                  select(colour.y >= 0.f, d_clamped.y, 0.f),
                  select(colour.z >= 0.f, d_clamped.z, 0.f)};
  Vec3 d_direction = all3(0.f);
  for_each_harmonic(count, direction, [&](int k, Real basis, Vec3 slope) AAG_INLINE {
    d_direction = d_direction + slope * dot(d, {sh[3 * k], sh[3 * k + 1], sh[3 * k + 2]});
    sh[3 * k] = d.x * basis, sh[3 * k + 1] = d.y * basis, sh[3 * k + 2] = d.z * basis;
  });
  return d_direction;
}

}  // namespace aag
