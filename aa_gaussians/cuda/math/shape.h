// From a Gaussian's parameters to its filtered shape in camera space, and back for gradients.
// Every method starts here.
#pragma once

#include "math/linear.h"

namespace aag {

// The parameters other than colour, or their gradients, in the order of Field.
struct Gaussian {
  Vec3 mean;
  Quat quat;
  Vec3 scale;
  Real opacity;
};

// Calls visit(field, its width as a Constant, its first place in a Gaussian).
template <class Visit>
AAG_FN void for_each_shape_field(Visit visit) {
  visit(kMeans, Constant<3>(), 0);
  visit(kQuats, Constant<4>(), 3);
  visit(kScales, Constant<3>(), 7);
  visit(kOpacities, Constant<1>(), 10);
}

AAG_FN Gaussian activated(Gaussian g) {
  g.scale = {exp2(g.scale.x * kLog2E), exp2(g.scale.y * kLog2E), exp2(g.scale.z * kLog2E)};
  g.opacity = sigmoid(g.opacity);
  return g;
}

AAG_FN Gaussian activation_backward(const Gaussian& active, Gaussian d) {
  d.scale = d.scale * active.scale;
  d.opacity *= active.opacity * (1.f - active.opacity);
  return d;
}

struct Shape {
  Gaussian gaussian;  // activated
  Mask finite;
  Mat3 rotation;
  Vec3 direction;  // from the camera to the mean, in the world
  Real distance;
  Vec3 sigma;    // filtered scales
  Real opacity;  // filtered
  Vec3 centre;   // in camera space
  Mat3 axes;     // its columns are the scaled axes in camera space: covariance = axes axes^T
};

// The squared areas of an ellipsoid's three principal sections, from its variances.
AAG_FN Vec3 sections(Vec3 v) { return {v.y * v.z, v.x * v.z, v.x * v.y}; }

// `rate` is infinite for a Gaussian that has none.
AAG_FN Shape shape_of(const Gaussian& stored, Real rate, bool raw, const View& view) {
  Shape s;
  const Gaussian& g = s.gaussian = raw ? activated(stored) : stored;
  s.finite =
      is_finite(sum(stored.mean + stored.quat.v + stored.scale) + stored.quat.w + stored.opacity) &&
      rate >= 0.f;
  s.rotation = rotation_of(g.quat);
  s.centre = mat3(view.rotation) * g.mean + vec3(view.translation);
  const Vec3 offset = g.mean - vec3(view.position);
  s.distance = length(offset);
  s.direction = offset * (1.f / s.distance);
  s.sigma = g.scale;
  s.opacity = g.opacity;

  if (view.filter != Filter::kNone) {
    Real interval = 1.f / rate;
    if (view.filter == Filter::kAdaptive) {
      const Real depth = view.projection == Projection::kPinhole ? s.centre.z : s.distance;
      interval = max(interval, depth / (view.fx > view.fy ? view.fx : view.fy));
    }
    const Vec3 variance = g.scale * g.scale;
    const Vec3 widened = variance + all3(square(interval) * view.filter_variance + kTiny);
    s.sigma = {sqrt(widened.x), sqrt(widened.y), sqrt(widened.z)};
    if (view.filter == Filter::kAdaptive) {
      const Vec3 own = s.direction * s.rotation, weights = own * own;
      s.opacity *= sqrt(dot(weights, sections(variance)) / dot(weights, sections(widened)));
    } else {
      const Vec3 shrink = g.scale / s.sigma;
      s.opacity *= abs(shrink.x * shrink.y * shrink.z);
    }
  }
  s.axes = scale_columns(mat3(view.rotation) * s.rotation, s.sigma);
  return s;
}

// What a method's backward pass gives.
struct ShapeGradient {
  Vec3 centre;
  Mat3 axes;
  Real log_opacity;
  Vec2 screen;  // with respect to the position on the screen; it only guides densification
};

// In the order of kViewGradients.
struct ViewGradient {
  Mat3 rotation;
  Vec3 translation, position;
};

AAG_FN Gaussian shape_backward(const Shape& s, const View& view, const ShapeGradient& d,
                               Vec3 d_direction, ViewGradient& d_view) {
  const Gaussian& g = s.gaussian;
  const Mat3 d_world_axes = transposed(mat3(view.rotation)) * d.axes;
  Mat3 d_rotation = scale_columns(d_world_axes, s.sigma);
  Vec3 d_scale =
      d_world_axes.x * s.rotation.x + d_world_axes.y * s.rotation.y + d_world_axes.z * s.rotation.z;

  // The variance that a filter adds counts as a constant.
  if (view.filter != Filter::kNone) d_scale = d_scale * g.scale / s.sigma;
  const Vec3 variance = g.scale * g.scale, widened = s.sigma * s.sigma;
  if (view.filter == Filter::kSmoothing) {
    d_scale = d_scale + (all3(1.f) - variance / widened) / g.scale * d.log_opacity;
  } else if (view.filter == Filter::kAdaptive) {
    const Vec3 own = s.direction * s.rotation, w = own * own;
    const Real plain = d.log_opacity / dot(w, sections(variance));
    const Real wide = d.log_opacity / dot(w, sections(widened));
    const Vec3 v = variance * plain - widened * wide;
    d_scale = d_scale +
              g.scale * Vec3{w.y * v.z + w.z * v.y, w.x * v.z + w.z * v.x, w.x * v.y + w.y * v.x};
    const Vec3 d_own = own * (sections(variance) * plain - sections(widened) * wide);
    d_rotation = d_rotation + outer(s.direction, d_own);
    d_direction = d_direction + s.rotation * d_own;
  }

  const Vec3 d_offset =
      (d_direction - s.direction * dot(s.direction, d_direction)) * (1.f / s.distance);
  d_view = {scale_columns(d.axes, s.sigma) * transposed(s.rotation) + outer(d.centre, g.mean),
            d.centre, d_offset * Real(-1.f)};
  return {d.centre * mat3(view.rotation) + d_offset,
          rotation_backward(g.quat, s.rotation, d_rotation), d_scale, d.log_opacity / g.opacity};
}

}  // namespace aag
