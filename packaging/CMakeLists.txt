# What is installed, and the .deb. The library and its headers get folders of their own, off the
# loader's and the compiler's paths, so that the system's NCCL is neither replaced nor shadowed.
include(CMakePackageConfigHelpers)

if(SKBUILD)
    set(bin ${SKBUILD_SCRIPTS_DIR})
    set(top ${SKBUILD_DATA_DIR}/)
    # A wheel would hold a link as a second copy, and a process must load only one.
    set(link NAMELINK_SKIP)
else()
    set(bin bin)
endif()

install(TARGETS braid RUNTIME DESTINATION ${bin})
install(TARGETS nccl LIBRARY DESTINATION ${top}lib/braid ${link})
install(DIRECTORY ../include/ DESTINATION ${top}include/braid)

configure_file(braid.pc.in braid.pc @ONLY)
write_basic_package_version_file(BraidConfigVersion.cmake COMPATIBILITY SameMinorVersion)
set(here ${CMAKE_CURRENT_BINARY_DIR})
install(FILES ${here}/braid.pc DESTINATION ${top}lib/pkgconfig)
install(FILES BraidConfig.cmake ${here}/BraidConfigVersion.cmake DESTINATION ${top}lib/cmake/Braid)
install(FILES completion.bash DESTINATION ${top}share/bash-completion/completions RENAME braid)
# As in the checkout, so that the links between the pages hold.
install(DIRECTORY ../docs DESTINATION ${top}share/doc/braid)
install(FILES ../README.md ../CHANGELOG.md ../CONTRIBUTING.md ../SECURITY.md
    DESTINATION ${top}share/doc/braid)
install(FILES ../LICENSE DESTINATION ${top}share/doc/braid RENAME copyright)
# The licences of what is linked statically ask to travel with it.
foreach(name libsodium libjansson libyaml)
    file(GLOB notices ${BRAID_SYSROOT}/usr/share/doc/${name}*/copyright /usr/share/doc/${name}*/copyright)
    list(POP_FRONT notices notice)
    if(notice)
        file(REAL_PATH ${notice} notice)
        install(FILES ${notice} DESTINATION ${top}share/doc/braid RENAME copyright.${name})
    endif()
endforeach()

# The commands' man pages are made from --help, so a cross-build runs braid under its emulator.
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
    message(WARNING "Without CMAKE_CROSSCOMPILING_EMULATOR, the commands get no man pages")
    add_custom_target(man)
else()
    set(man1 ${PROJECT_BINARY_DIR}/man/man1)
    add_custom_command(OUTPUT ${man1}/braid.1
        COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/man/from-help ${man1}
            ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:braid>
        DEPENDS braid man/from-help man/from-help.awk man/braid.1.end
        COMMENT "Making the man pages" VERBATIM)
    add_custom_target(man ALL DEPENDS ${man1}/braid.1)
    install(DIRECTORY ${man1} DESTINATION ${top}share/man)
endif()
file(GLOB calls CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/man man/*.3)
foreach(page ${calls})
    configure_file(man/${page} ${PROJECT_BINARY_DIR}/man/man3/${page} @ONLY)
    install(FILES ${PROJECT_BINARY_DIR}/man/man3/${page} DESTINATION ${top}share/man/man3)
endforeach()

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Braid developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Collective communication for DGX Spark clusters")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "A library that stands in for NCCL on GB10 machines, and a command that sets
a cluster up, launches jobs on it and watches them.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.35)")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "curl, ibverbs-providers, libibverbs1, libmnl0, openssh-client")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    set(CPACK_DEBIAN_PACKAGE_ARCHITECTURE arm64)
else()
    set(CPACK_DEBIAN_PACKAGE_ARCHITECTURE amd64)
endif()
# Whatever the umask of whoever builds it.
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
include(CPack)
