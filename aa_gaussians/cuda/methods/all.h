// A method is a policy: a struct of static functions that both back ends call.
//
//   Splat<T>          what blending needs of a Gaussian: 12 or 16 values, colour first
//   prepare           a Shape to a Splat, its bounds on the screen, and whether it shows
//   reach             whether a Splat can touch a rectangle; may err toward yes
//   pixel, evaluate   a Splat at a pixel to a Fragment, which starts with alpha and depth
//   differentiate     a Fragment's kSums terms; returns its pull on the screen, in pull_unit
//   prepare_backward  the sums of those terms to a ShapeGradient
//   kSortsPixels      whether each pixel blends by its own `order`, not by the centres' depth
//   kKinds            if over 1, evaluate<k> is a short way for splats that are `is_kind` k, and
//                     the last kind is the general one
#pragma once

#include "methods/aaa_ablations.h"
#include "methods/aaa_wide.h"
#include "methods/analytic.h"
#include "methods/mip.h"

namespace aag {

template <class Function>
void with_method(Policy policy, Function function) {
  switch (policy) {
    case Policy::kMip: return function(Mip());
    case Policy::kAnalytic: return function(Analytic());
    case Policy::kAaa: return function(Aaa());
    case Policy::kAaaUnsorted: return function(AaaUnsorted());
    case Policy::kAaaFlat: return function(AaaFlat());
    case Policy::kAaaWide: return function(AaaWide());
  }
}

}  // namespace aag
