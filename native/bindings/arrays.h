// Conversions between numpy arrays and the core's spans and matrices.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../ids.h"

namespace shardwalk::bindings {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <typename T>
using Vector = nb::ndarray<nb::numpy, T, nb::ndim<1>, nb::c_contig>;
// Rows may lie any distance apart. An argument that is written to must be marked noconvert().
template <typename T>
using Rows = nb::ndarray<nb::numpy, T, nb::ndim<2>>;

template <typename T>
std::span<T> span_of(const Vector<T>& array) {
  return {array.data(), array.size()};
}

// For an array of plain structs, which numpy holds as their fields.
template <typename Struct, typename T>
std::span<Struct> structs_of(const Vector<T>& array) {
  return {reinterpret_cast<Struct*>(array.data()), array.nbytes() / sizeof(Struct)};
}

template <typename T>
Matrix<T> matrix_of(const Rows<T>& array) {
  const size_t rows = array.shape(0), columns = array.shape(1);
  require(array.size() == 0 || ((columns == 1 || array.stride(1) == 1) && array.stride(0) >= 0),
          "a row's values must be contiguous");
  return {array.data(), rows, columns, rows > 1 ? static_cast<size_t>(array.stride(0)) : columns};
}

inline IdListView ids_of(const Vector<const uint8_t>& text, const Vector<const uint64_t>& offsets) {
  return {{reinterpret_cast<const char*>(text.data()), text.size()}, span_of(offsets)};
}

// Hands a container's memory to numpy. Needs the GIL.
template <typename T, typename Container>
Vector<T> to_numpy(Container values) {
  auto* owned = new Container(std::move(values));
  const nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<Container*>(p); });
  return {reinterpret_cast<T*>(owned->data()),
          {owned->size() * sizeof(typename Container::value_type) / sizeof(T)},
          owner};
}

inline auto to_numpy(IdList ids) {
  return std::pair(to_numpy<uint8_t>(std::move(ids.text)),
                   to_numpy<uint64_t>(std::move(ids.offsets)));
}

auto without_gil(auto work) {
  const nb::gil_scoped_release release;
  return work();
}

void bind_parsing(nb::module_& module);
void bind_loading(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_skip_gram(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_ranking(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_codecs(nb::module_& module);

}  // namespace shardwalk::bindings
