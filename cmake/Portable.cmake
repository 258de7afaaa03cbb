# The build for the self-contained wheel, which takes nothing from the system but the C library.
# Z3 is called through its C interface, so it can use the system's C++ runtime beside ours.
add_link_options(-static-libstdc++ -static-libgcc)
set(ppc_fmt fmt::fmt-header-only)
install(DIRECTORY ${PPC_LICENCES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
