# The native tests and fuzz targets, under the sanitizers. scripts/test-native builds and runs them.
cmake_minimum_required(VERSION 3.20)
project(shardwalk_native_tests LANGUAGES CXX)

option(THREADS "ThreadSanitizer, which cannot be combined with the others" OFF)
if(CMAKE_CROSSCOMPILING)
  # The sanitizers do not run under qemu, so this build is the one that users get.
  set(CMAKE_BUILD_TYPE Release)
  add_link_options(-static)
  set(TESTS core_test threads_test)
elseif(THREADS)
  add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=thread)
  add_link_options(-fsanitize=thread)
  set(TESTS threads_test)
else()
  add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS
                      -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  file(GLOB TESTS CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} core_test.cpp fuzz_*.cpp)
  list(TRANSFORM TESTS REPLACE "\\.cpp$" "")
endif()
add_subdirectory(.. core)

add_library(test_support STATIC small_graph.cpp)
target_link_libraries(test_support PUBLIC shardwalk_native)

foreach(name ${TESTS})
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE test_support)
  if(name MATCHES "^fuzz_")
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  endif()
endforeach()
