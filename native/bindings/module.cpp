#include <system_error>

#include "../dispatch.h"
#include "arrays.h"

using namespace shardwalk;
using namespace shardwalk::bindings;

NB_MODULE(_native, module) {
  // Daemon threads may still hold native objects when the interpreter ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });

  module.attr("NO_ROW") = kNoRow;
  module.attr("ROW_ALIGNMENT") = kRowAlignment;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* set : usable_kernels()) names.emplace_back(set->name);
    return names;
  });

  bind_parsing(module);
  bind_loading(module);
  bind_graph(module);
  bind_skip_gram(module);
  bind_gradients(module);
  bind_rows(module);
  bind_codecs(module);
}
