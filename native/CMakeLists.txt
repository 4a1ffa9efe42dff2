# The core as a static library, free of Python.
file(GLOB SOURCES CONFIGURE_DEPENDS *.cpp)
add_library(shardwalk_native STATIC ${SOURCES})
target_compile_features(shardwalk_native PUBLIC cxx_std_20)
target_compile_options(shardwalk_native PRIVATE -Wall -Wextra)
set_target_properties(shardwalk_native PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                  CXX_VISIBILITY_PRESET hidden)

function(add_kernels set lanes)
  add_library(kernels_${set} OBJECT kernels/kernels.cpp)
  target_compile_features(kernels_${set} PRIVATE cxx_std_20)
  target_compile_definitions(kernels_${set} PRIVATE SHARDWALK_SET=${set} SHARDWALK_LANES=${lanes})
  target_compile_options(kernels_${set} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN})
  set_target_properties(kernels_${set} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(shardwalk_native PRIVATE $<TARGET_OBJECTS:kernels_${set}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The packed store needs popcnt. numpy has the same floor.
  target_compile_options(shardwalk_native PUBLIC -march=x86-64-v2)
  add_kernels(baseline 4 -march=x86-64-v2)
  add_kernels(avx2 8 -march=x86-64-v3)
  add_kernels(avx512 16 -march=x86-64-v4)
  add_kernels(avx512bf16 16 -march=x86-64-v4 -mavx512bf16)
else()
  add_kernels(baseline 4)
endif()
