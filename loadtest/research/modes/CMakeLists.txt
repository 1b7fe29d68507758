throng_library(throng_modes
    SOURCES tested_cipher.c elastic.c modes.c properties.c randomness.c ranking.c repeats.c
    LINKS throng_study throng_crypto throng_report m)
