# Sets `result` to the version, such as 2.13.0, of the LibTorch that Torch.cmake found.
function(ppc_torch_version result)
  file(GLOB headers ${PPC_TORCH_INCLUDE_DIR}/torch/headeronly/version.h
                    ${PPC_TORCH_INCLUDE_DIR}/torch/csrc/api/include/torch/version.h)
  set(version "")
  foreach(header ${headers})
    file(STRINGS ${header} lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    list(TRANSFORM lines REPLACE "^.* " "")
    if(lines)
      list(JOIN lines . version)
    endif()
  endforeach()
  set(${result} ${version} PARENT_SCOPE)
endfunction()
