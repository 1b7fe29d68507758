# A TEST KEY. It is public, so never use it.
# A throng profile.
# name: bob
# group: default
# expires: 2099-07-16T05:10:20Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = 34765b817c6ca39ed291b9ab42b08ec9dfa94c5e6e102d67ad4b6a7fca88f820
authority = 2de4e8cb88ae9092f0a759b39f617f068b4e4c179fd5b126381b3884f765809e
authority = ad3c8f1e46fa95aaec325616c4c8e13fb8dc196f2d7ca5501ae4e952e97ac2df
credential = 0a430a03626f62120764656661756c741a20502f1ad9a674e4a6a0cdcd0e4295
credential = df31b611a859f452ba11163514ab1f5f567720e2d2b7cdf0e1e70228bca49f9d
credential = 0f3008380212202de4e8cb88ae9092f0a759b39f617f068b4e4c179fd5b12638
credential = 1b3884f765809e1a40c308956811d3b83e2e828d6298d22cab0e800852bdc96e
credential = 07e888044cd1160380389ec50bbd8e4a6bd077e213cbdcdccfc7710eb9eda348
credential = b1086fa603c422080c

# A secret throng key.
[key]
format = 1
type = client
secret = 8e628104e3461a6947212b68467fe9fbfa8be192289a34ebe78c3b05b6a0dbdf
