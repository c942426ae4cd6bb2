cmake_minimum_required(VERSION 3.16.3...3.28)

project(SpineSynth)

# The three addresses are to be filled in when the repository has a public one, with scm_url in SpineSynth.json.
set(EXTENSION_HOMEPAGE "README.md")
set(EXTENSION_ICONURL "SpineSynth.png")
set(EXTENSION_SCREENSHOTURLS "docs/images/slicer-views.png")
set(EXTENSION_CONTRIBUTORS "The SpineSynth contributors")
set(EXTENSION_DESCRIPTION "Synthetic CT, uncertainty, named vertebrae and Cobb angles from spine MR. Research software, not a medical device.")
set(EXTENSION_DEPENDS "PyTorch")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(SpineSynth)

# Slicer's macro installs nothing from above its own folder, so the library is a second "module", built from here.
file(GLOB_RECURSE scripts RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS SpineSynthLib/*.py)
file(GLOB_RECURSE resources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS SpineSynthLib/* Resources/*)
list(FILTER resources EXCLUDE REGEX "\\.pyc?$|/\\.")
slicerMacroBuildScriptedModule(
  NAME SpineSynthLib
  SCRIPTS ${scripts}
  RESOURCES ${resources} pyproject.toml LICENSE NOTICE
  )

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
