# A test double of Slicer's build tree. It copies a module's files to `modules`, under their listed relative paths.
set(Slicer_USE_FILE "${CMAKE_BINARY_DIR}/nothing.cmake")
set(Slicer_EXTENSION_GENERATE_CONFIG "${Slicer_USE_FILE}")
set(Slicer_EXTENSION_CPACK "${Slicer_USE_FILE}")
file(TOUCH "${Slicer_USE_FILE}")

function(slicerMacroBuildScriptedModule)
  cmake_parse_arguments(MODULE "WITH_GENERIC_TESTS" "NAME" "SCRIPTS;RESOURCES" ${ARGN})
  foreach(name ${MODULE_SCRIPTS} ${MODULE_RESOURCES})
    configure_file("${name}" "${CMAKE_BINARY_DIR}/modules/${name}" COPYONLY)
  endforeach()
endfunction()
