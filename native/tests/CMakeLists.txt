# The native tests and fuzz targets, under the sanitizers. scripts/test-native builds and runs them.
cmake_minimum_required(VERSION 3.20)
project(shardwalk_native_tests LANGUAGES CXX)

option(THREADS "ThreadSanitizer, which cannot be combined with the others" OFF)
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS)
if(THREADS)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
else()
  add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
add_subdirectory(.. core)

add_library(test_support STATIC small_graph.cpp)
target_link_libraries(test_support PUBLIC shardwalk_native)

if(THREADS)
  add_executable(threads_test threads_test.cpp)
  target_link_libraries(threads_test PRIVATE test_support)
  return()
endif()

file(GLOB TARGETS CONFIGURE_DEPENDS fuzz_*.cpp)
foreach(source ${TARGETS})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support -fsanitize=fuzzer)
endforeach()

add_executable(core_test core_test.cpp)
target_link_libraries(core_test PRIVATE test_support)
