// Small vectors and matrices of Real: a float on a GPU, a vector of lanes on a CPU.
#pragma once

#include <type_traits>

#include "api.h"
#ifdef AAG_GPU
#include "gpu/scalar.h"
#else
#include "cpu/simd.h"
#endif

namespace aag {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

constexpr float kPi = 3.14159265f, kLog2E = 1.44269504f;
constexpr float kHuge = 3e38f, kTiny = 1e-30f;

#ifdef AAG_GPU
AAG_FN Real exp2_of_small(Real a) { return exp2(a); }
#endif

AAG_FN Real square(Real a) { return a * a; }
AAG_FN Real clamp(Real a, Real low, Real high) { return min(max(a, low), high); }
AAG_FN Mask is_finite(Real a) { return abs(a) < kHuge; }
AAG_FN Real sigmoid(Real a) { return 1.f / (1.f + exp2(a * -kLog2E)); }

struct Vec2 {
  Real x, y;
};

struct Vec3 {
  Real x, y, z;
};

AAG_FN Vec3 vec3(const float* a) { return {a[0], a[1], a[2]}; }
AAG_FN Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
AAG_FN Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
AAG_FN Vec3 operator*(Vec3 a, Vec3 b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
AAG_FN Vec3 operator/(Vec3 a, Vec3 b) { return {a.x / b.x, a.y / b.y, a.z / b.z}; }
AAG_FN Vec3 operator*(Vec3 a, Real b) { return {a.x * b, a.y * b, a.z * b}; }
AAG_FN Vec3 all3(Real a) { return {a, a, a}; }
AAG_FN Real sum(Vec3 a) { return a.x + a.y + a.z; }
AAG_FN Real dot(Vec3 a, Vec3 b) { return sum(a * b); }
AAG_FN Real length(Vec3 a) { return sqrt(dot(a, a)); }
AAG_FN Real largest(Vec3 a) { return max(a.x, max(a.y, a.z)); }
AAG_FN Vec3 cross(Vec3 a, Vec3 b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

struct Mat3 {
  Vec3 x, y, z;  // rows
};

AAG_FN Mat3 mat3(const float (&a)[3][3]) { return {vec3(a[0]), vec3(a[1]), vec3(a[2])}; }
AAG_FN Mat3 transposed(const Mat3& a) {
  return {{a.x.x, a.y.x, a.z.x}, {a.x.y, a.y.y, a.z.y}, {a.x.z, a.y.z, a.z.z}};
}
AAG_FN Vec3 operator*(const Mat3& a, Vec3 b) { return {dot(a.x, b), dot(a.y, b), dot(a.z, b)}; }
AAG_FN Vec3 operator*(Vec3 a, const Mat3& b) { return b.x * a.x + b.y * a.y + b.z * a.z; }
AAG_FN Mat3 operator*(const Mat3& a, const Mat3& b) { return {a.x * b, a.y * b, a.z * b}; }
AAG_FN Mat3 operator+(const Mat3& a, const Mat3& b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
AAG_FN Mat3 outer(Vec3 a, Vec3 b) { return {b * a.x, b * a.y, b * a.z}; }
AAG_FN Mat3 scale_columns(const Mat3& a, Vec3 b) { return {a.x * b, a.y * b, a.z * b}; }

struct Quat {
  Real w;
  Vec3 v;
};

// Of a quaternion of any length; zero counts as no rotation.
AAG_FN Mat3 rotation_of(const Quat& q) {
  const Vec3 v = q.v, s = v * (2.f / max(q.w * q.w + dot(v, v), kTiny));
  return {{1.f - s.y * v.y - s.z * v.z, s.x * v.y - s.z * q.w, s.x * v.z + s.y * q.w},
          {s.x * v.y + s.z * q.w, 1.f - s.x * v.x - s.z * v.z, s.y * v.z - s.x * q.w},
          {s.x * v.z - s.y * q.w, s.y * v.z + s.x * q.w, 1.f - s.x * v.x - s.y * v.y}};
}

// Only the torque, the part of d_rotation that turns the Gaussian, reaches the quaternion.
AAG_FN Quat rotation_backward(const Quat& q, const Mat3& rotation, const Mat3& d_rotation) {
  const Mat3 &r = rotation, &d = d_rotation;
  const Vec3 torque = Vec3{dot(d.z, r.y) - dot(d.y, r.z), dot(d.x, r.z) - dot(d.z, r.x),
                           dot(d.y, r.x) - dot(d.x, r.y)} *
                      (2.f / max(q.w * q.w + dot(q.v, q.v), kTiny));
  return {-dot(torque, q.v), torque * q.w + cross(torque, q.v)};
}

// A rectangle on the screen, in pixels.
struct Rect {
  Real left, top, right, bottom;
};

}  // namespace aag
