cmake_minimum_required(VERSION 3.25)
project(ppc VERSION 0.1.0 LANGUAGES CXX)

option(PPC_EXECUTOR "Build the executor, which needs LibTorch" ON)
option(PPC_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PPC_WERROR "Treat warnings as errors" OFF)
set(PPC_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(schemas)
if(PPC_TESTS)
  enable_testing()
endif()
