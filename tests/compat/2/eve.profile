# A throng profile.
# name: eve
# group: default
# expires: 2095-06-10T22:52:25Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = 6c4e716b97b94238042f75734ea7f5c8d053fc0c9c01e924e316d99e2ac0de46
authority = 51a9d118cc7de608b0c4e45b99baed0001987e0468c1aca66162aeeab797902c
credential = 0a430a03657665120764656661756c741a201500e2362c55729cac5f832a86e0
credential = b2f1cbbe7ce859ef358eac1a9a6a792b340c2097b1ada6daf9980328a9ebccdf
credential = 0e30083802122051a9d118cc7de608b0c4e45b99baed0001987e0468c1aca661
credential = 62aeeab797902c1a4016f8ecad095486b568d2c1518f0baa0465a61d340d7814
credential = cc9ad2011483ac665233ba8629094a39f3006de9bcd94a5a4ed281b1018ae620
credential = af64a68a79db55f307

# A secret throng key.
[key]
format = 1
type = client
secret = 9cbfef3ed7ebf084af0181942f7db84011221a34a55bb08d0425be3bb4ea7a66
