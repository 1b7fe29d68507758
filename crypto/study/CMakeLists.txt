# For study, not for traffic: only throng-load links this.
throng_library(throng_study
    SOURCES aes.c base.c camellia.c elastic.c elastic_modes.c misty1.c modes.c properties.c rc4.c rc6.c repeats.c
            samples.c sboxes.c wrapped.c
    LINKS throng_common PkgConfig::GCRYPT PkgConfig::SODIUM)

throng_test(study_test SOURCES tests/study_test.c LINKS throng_study PkgConfig::JANSSON m)
