cmake_minimum_required(VERSION 3.25)
project(ppc VERSION 0.1.0 LANGUAGES CXX)

option(PPC_EXECUTOR "Build the executor, which needs LibTorch" ON)
option(PPC_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PPC_WERROR "Treat warnings as errors" OFF)
option(PPC_FUZZ "Build the libFuzzer targets, which needs Clang" OFF)
set(PPC_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(schemas)
add_subdirectory(compiler)
add_subdirectory(verifier)

find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
add_subdirectory(tools/common)
add_subdirectory(tools/export)
add_subdirectory(tools/cli)

if(PPC_EXECUTOR)
  add_subdirectory(executor)
endif()

if(PPC_TESTS)
  enable_testing()
  find_package(doctest 2.4.9 REQUIRED)
  add_subdirectory(tests)
endif()
