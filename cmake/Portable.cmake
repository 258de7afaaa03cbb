# The build for the self-contained wheel. Our code needs a newer C++ runtime than an old system
# has, so it gets its own, which it keeps to itself. Z3 and fmt are content with the system's.
add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL)
