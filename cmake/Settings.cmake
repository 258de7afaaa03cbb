# Compiler settings and the helpers that every target is declared with.
include(GNUInstallDirs)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(PPC_CCACHE ccache)
if(PPC_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${PPC_CCACHE})
endif()

if(PPC_SANITIZE)
  add_compile_options(-fsanitize=${PPC_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${PPC_SANITIZE})
  # Or Abseil's headers would lay out their tables differently from the libraries that we link.
  add_compile_definitions(NDEBUG_SANITIZER)
endif()

if(PPC_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

function(ppc_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                                           $<$<BOOL:${PPC_WERROR}>:-Werror>)
endfunction()

# Declares ppc::NAME from the current folder, with its public headers under include/.
function(ppc_library name)
  add_library(ppc_${name} STATIC ${ARGN})
  add_library(ppc::${name} ALIAS ppc_${name})
  set_target_properties(ppc_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(ppc_${name} PUBLIC cxx_std_20)
  target_include_directories(ppc_${name}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/src)
  ppc_warnings(ppc_${name})
  install(TARGETS ppc_${name} EXPORT ppcTargets)
  install(DIRECTORY include/ TYPE INCLUDE)
endfunction()
