# What the schemas, compiler and verifier link. The installed package includes this file too.

# Recent Protobuf ships a package file that knows its Abseil libraries; Debian's has only CMake's.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf 3.21 MODULE REQUIRED)
endif()

find_package(fmt 9 REQUIRED)
find_package(Iconv REQUIRED)  # It is part of the C library.

# Debian's Z3 has no package file either.
if(NOT TARGET ppc_z3)
  find_path(PPC_Z3_INCLUDE_DIR z3++.h REQUIRED)
  find_library(PPC_Z3_LIBRARY z3 REQUIRED)
  add_library(ppc_z3 UNKNOWN IMPORTED)
  set_target_properties(ppc_z3 PROPERTIES IMPORTED_LOCATION ${PPC_Z3_LIBRARY}
                                          INTERFACE_INCLUDE_DIRECTORIES ${PPC_Z3_INCLUDE_DIR})
endif()
