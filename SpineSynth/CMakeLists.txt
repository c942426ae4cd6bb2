slicerMacroBuildScriptedModule(
  NAME SpineSynth
  SCRIPTS SpineSynth.py
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT SpineSynth.py)
endif()
