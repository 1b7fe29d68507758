# A throng profile.
# name: alice
# group: default
# expires: 2095-06-10T22:52:25Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = 6c4e716b97b94238042f75734ea7f5c8d053fc0c9c01e924e316d99e2ac0de46
authority = 51a9d118cc7de608b0c4e45b99baed0001987e0468c1aca66162aeeab797902c
credential = 0a450a05616c696365120764656661756c741a20d1758fe2b5a3a6cabeb83e8b
credential = 97b7bec758b6c704c1082f996e0a375cca72b12120cab9a6a6daf9980328a9eb
credential = ccdf0e30083802122051a9d118cc7de608b0c4e45b99baed0001987e0468c1ac
credential = a66162aeeab797902c1a406514e282b4c099009f836279543cc6747cd56f3a9c
credential = c2de4da4bc1ec20eede23cb8fc9e21bd074506b9e901b5269b0d60409b64e30c
credential = 09a233d6740d3bbcec6105

# A secret throng key.
[key]
format = 1
type = client
secret = 9fb8d857f838465e530a104b6393dd682fe4066fea544060220f816e99b06ef9
