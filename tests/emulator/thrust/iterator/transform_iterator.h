// Stands in for as much of Thrust's iterator as the scan reads.
#pragma once

namespace thrust {

template <class T, class Function>
auto make_transform_iterator(const T* values, Function function) {
  struct Iterator {
    const T* values;
    Function function;
    auto operator[](int i) const { return function(values[i]); }
  };
  return Iterator{values, function};
}

}  // namespace thrust
