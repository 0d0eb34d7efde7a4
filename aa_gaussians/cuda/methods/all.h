// A method is a policy: a struct of static functions that both back ends call.
//
//   kName             what Python asks for it by
//   Splat<T>          what blending needs of a Gaussian: 12 or 16 values, colour first
//   prepare           a Shape to a Splat, its bounds on the screen, and whether it shows
//   reach             whether a Splat can touch a rectangle; may err toward yes
//   pixel, evaluate   a Splat at a pixel to a Fragment, which starts with alpha and depth
//   differentiate     a Fragment's kSums terms; returns its pull on the screen, in pull_unit
//   prepare_backward  the sums of those terms to a ShapeGradient
//   kSortsPixels      whether each pixel blends by its own `order`, not by the centres' depth;
//                     `depth_at` then gives a fragment's depth from its order
//   kHasHull          whether `hull` gives an ellipse around a Splat, a quicker way than `reach`
//   kKinds            if over 1, evaluate<k> is a short way for splats whose `kind_of` is k, and
//                     the last kind is the general one
#pragma once

#include "methods/aaa_ablations.h"
#include "methods/aaa_wide.h"
#include "methods/analytic.h"
#include "methods/mip.h"

namespace aag {

template <class... Method>
struct PolicyList {
  static_assert(((kSplatFloats<Method> <= kMaxSplatFloats) && ...), "a Splat is too large");
  static_assert(((kSplatFloats<Method> % 4 == 0) && ...), "a GPU moves Splats in fours of floats");
  static_assert(((kSumCount<Method, true> <= kMaxSums) && ...), "a method has too many sums");

  static std::vector<std::string> names() { return {Method::kName...}; }

  template <class Function>
  static void visit(int policy, Function function) {
    int place = 0;
    ((place++ == policy ? function(Method()) : void()), ...);
  }
};

using Policies = PolicyList<Mip, Analytic, Aaa, AaaUnsorted, AaaFlat, AaaWide>;

template <class Function>
void with_method(int policy, Function function) {
  Policies::visit(policy, function);
}

}  // namespace aag
