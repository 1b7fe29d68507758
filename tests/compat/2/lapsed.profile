# A throng profile.
# name: lapsed
# group: default
# expires: 2026-12-29T22:52:26Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = 6c4e716b97b94238042f75734ea7f5c8d053fc0c9c01e924e316d99e2ac0de46
authority = 51a9d118cc7de608b0c4e45b99baed0001987e0468c1aca66162aeeab797902c
credential = 0a460a066c6170736564120764656661756c741a20bf3575f0b81d23423c44a4
credential = 03d4c843f2719c0d3baede27b55cc08309f285d07a20afdbbba6daf9980328aa
credential = f3d0d90630083802122051a9d118cc7de608b0c4e45b99baed0001987e0468c1
credential = aca66162aeeab797902c1a40fd8db4b1f77bef5b7e069ed8b0aa014df313c0f3
credential = f5d31a3cbabf840b8a6a4359ecbb4e0126eb56f22469d6d2cee2cf819b8c7d00
credential = 76da054dda1d49e9d3f16b06

# A secret throng key.
[key]
format = 1
type = client
secret = 3b980ecd9913084218cc2c53573a6e4b37a4f026cad8fb7977b8625154d67073
