cmake_minimum_required(VERSION 3.20)
project(shardwalk LANGUAGES NONE)

set(NEEDS_COMPILER
    "Shardwalk needs a C++20 compiler (g++ 12 or clang 14, or newer) and found none that fits. "
    "Install one, for example with `apt-get install g++` or `dnf install gcc-c++`, or set CXX.")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR ${NEEDS_COMPILER})
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR ${NEEDS_COMPILER})
endif()

# Lets square roots be vectorised.
add_compile_options(-fno-math-errno)
add_subdirectory(native)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Built files land beside the sources, so `python -m` in the checkout works after any install.
set(CORE ${CMAKE_SOURCE_DIR}/shardwalk)

file(GLOB BINDINGS CONFIGURE_DEPENDS native/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${BINDINGS})
target_link_libraries(_native PRIVATE shardwalk_native)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CORE})
nanobind_add_stub(_native_stub MODULE _native OUTPUT ${CORE}/_native.pyi PYTHON_PATH ${CORE}
                  DEPENDS _native)

file(GLOB PROTOS CONFIGURE_DEPENDS proto/*.proto)
foreach(proto ${PROTOS})
  cmake_path(GET proto STEM name)
  list(APPEND MESSAGES ${CORE}/rpc/${name}_pb2.py)
endforeach()
add_custom_command(
  OUTPUT ${MESSAGES}
  COMMAND Python::Interpreter -m grpc_tools.protoc -Ishardwalk/rpc=${CMAKE_SOURCE_DIR}/proto
          --python_out=${CMAKE_SOURCE_DIR} --pyi_out=${CMAKE_SOURCE_DIR} ${PROTOS}
  DEPENDS ${PROTOS})
add_custom_target(messages ALL DEPENDS ${MESSAGES})

if(NOT SKBUILD_STATE STREQUAL "editable")
  install(TARGETS _native LIBRARY DESTINATION shardwalk)
  install(FILES ${MESSAGES} DESTINATION shardwalk/rpc)
  install(DIRECTORY user_configs toy_data DESTINATION shardwalk/bundled)
endif()
