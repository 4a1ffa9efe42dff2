# The native tests and fuzz targets, under the sanitizers. scripts/test-native builds and runs them.
cmake_minimum_required(VERSION 3.20)
project(shardwalk_native_tests LANGUAGES CXX)

add_compile_options(-O1 -gline-tables-only -fsanitize=address,undefined,fuzzer-no-link
                    -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=address,undefined)
add_subdirectory(.. core)

add_library(test_support STATIC small_graph.cpp)
target_link_libraries(test_support PUBLIC shardwalk_native)

file(GLOB TARGETS CONFIGURE_DEPENDS fuzz_*.cpp)
foreach(source ${TARGETS})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support -fsanitize=fuzzer)
endforeach()

add_executable(core_test core_test.cpp)
target_link_libraries(core_test PRIVATE test_support)
